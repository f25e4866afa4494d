name: flic

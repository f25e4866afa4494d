name: firth

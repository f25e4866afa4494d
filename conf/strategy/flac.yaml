name: flac

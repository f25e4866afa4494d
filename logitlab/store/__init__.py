"""What is stored: typed records, their files, and the migrations from earlier versions."""

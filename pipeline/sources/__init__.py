"""Where models come from: local files, exporters and downloads. Each kind of source is a class in a file of its own."""

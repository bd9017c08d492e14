"""Caffe: a `.prototxt` with the `.caffemodel` beside it. It is read, and never written."""

"""The image codec. Only codec.py, decoding.py and tiff.py import Pillow."""

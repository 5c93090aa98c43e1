"""The mixers and MLPs that families put into the decoder's blocks."""

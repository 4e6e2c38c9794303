"""FMD-GAN: labelled series in, new series of the same classes out."""

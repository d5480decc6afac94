"""Texture feature families: GLCM, GLRLM, GLSZM, NGTDM and Laws' texture energy."""

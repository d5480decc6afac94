"""Training and evaluation of the models. Analysis never imports this package."""

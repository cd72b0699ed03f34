"""Training and evaluation of U-Net segmentation models."""

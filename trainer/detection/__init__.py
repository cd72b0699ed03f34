"""Training, evaluation and import of Faster R-CNN detectors."""

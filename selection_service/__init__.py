"""The selection service, which stores scenes and labels and selects what to label next."""

"""The host side of `BasisClassifier`: its defaults, scaling, training and prediction."""

"""Masked point modelling, with states that must agree with a moving-average teacher's."""

# High precision everywhere.
name: none

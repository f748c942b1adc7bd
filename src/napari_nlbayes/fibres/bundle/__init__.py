"""From pictures to cores and back: finding, calibration, exports, the graph and interpolation."""

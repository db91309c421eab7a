"""What the three estimators and their models share on the driver."""

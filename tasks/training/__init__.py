"""The one trainer, and the forecaster's three stages."""

"""Where a fit's epochs are recorded while it trains."""

"""The training core that both models share. It knows neither of them."""

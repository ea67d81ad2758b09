"""Trees, their versions, and the bytes behind them."""

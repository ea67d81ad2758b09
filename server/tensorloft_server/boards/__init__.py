"""TensorBoard tasks: their records, and the live boards behind them."""

"""The public functions, and the job behind them."""

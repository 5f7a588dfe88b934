"""Tables, figures and the benchmark. Nothing above imports this."""

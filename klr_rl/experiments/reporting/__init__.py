"""Tables, charts and reports, and the workflows that produce them."""

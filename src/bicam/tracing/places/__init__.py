"""Which pixels each token stems from, and the grid that the tokens form."""

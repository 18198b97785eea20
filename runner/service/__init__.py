"""`runner serve`: a REST API that TAO's clients can use, and a live page."""

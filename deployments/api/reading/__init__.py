"""Takes in request bodies, and has them made into jobs where that can harm no other request."""

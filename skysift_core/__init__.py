"""Code that the client, the two services and the trainer share. It imports none of them."""

"""How hosts find each other and agree on who is in the group."""

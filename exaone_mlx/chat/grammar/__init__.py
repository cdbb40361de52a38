"""What a reply is held to, as llguidance grammars."""

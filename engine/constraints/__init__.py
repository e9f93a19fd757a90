"""Which tokens may come next: grammars, catalogues and bad words, over tokens as bytes."""

"""Models from the Hugging Face hub: fetched, exported and fed."""

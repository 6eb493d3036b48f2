"""Images that are one picture: thumbnails shortlist the pairs, and a close look verifies each."""

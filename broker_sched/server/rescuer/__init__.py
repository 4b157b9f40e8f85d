"""The service that repairs what nothing else would move, and the proofs that it rests on."""

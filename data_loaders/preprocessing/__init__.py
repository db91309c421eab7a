"""What is learnt from training rows, such as vocabularies and means, and the features made with it."""

"""What a run does after training, and a refresh before it: following the previous run, and the gates."""

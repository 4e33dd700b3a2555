"""From a suspect's outputs to class scores, without the assignment."""

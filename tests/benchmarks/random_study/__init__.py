"""The intervals of MAP and CM on random problems, against quadrature that does not use bayescli."""

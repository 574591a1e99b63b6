"""Opening data sets: folders, lists, archives and pickles as labelled images."""

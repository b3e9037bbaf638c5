"""Galleries: enrolling people, and naming the faces in photos. Nothing here needs torch."""

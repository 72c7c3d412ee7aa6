"""What CF, AnnData and their like say of the arrays in a store, whichever format holds it."""

"""What files say by convention: the names of axes, calendars, packed numbers and units. Every guess is made here."""

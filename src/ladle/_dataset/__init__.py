"""Sources and views: from an array of row numbers to a dict of arrays."""

"""Sequential RC-TGAN: a parent table and its child sequences in, new tables out."""

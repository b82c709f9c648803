"""From a lesion's files to its scans as they are analysed."""

"""The sessions that run or read other sessions."""

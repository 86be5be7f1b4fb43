name: least

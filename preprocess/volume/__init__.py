"""Medical volumes: finding them, reading them, and bringing them onto one grid."""

"""Drives a SUT under LoadGen. Each package here has one job."""

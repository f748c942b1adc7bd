"""The system of Izadi and Hamarneh (arXiv:2003.11177), and classical NL-Bayes."""

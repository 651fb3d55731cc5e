"""Sample inputs, comparison and bisection: does the result still compute what the source does?"""

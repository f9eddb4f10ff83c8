mechanism: none

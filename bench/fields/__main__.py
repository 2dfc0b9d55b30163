from bench.fields.reports import main

main()

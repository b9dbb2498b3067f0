from farhand.main import main

main()
